/* Sluice's C API: the engine of `sluice serve` inside your own process. Needs C99 or C++.
 *
 * Text is UTF-8. Every function may be called from any thread, and a model takes calls from many at once.
 * Structs grow only at their ends, so a program keeps working with a newer library. */
#ifndef SLUICE_H
#define SLUICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sluice_model sluice_model;
typedef struct sluice_reply sluice_reply;

typedef enum sluice_status {
  SLUICE_OK = 0,
  SLUICE_END = 1,       /* the reply has no more chunks */
  SLUICE_CANCELLED = 2, /* by sluice_cancel */
  SLUICE_INVALID = 3,   /* a wrong argument, flag or request; the model is unharmed */
  SLUICE_BUSY = 4,      /* the queue is full; try again */
  SLUICE_TOO_SMALL = 5, /* the buffer; the size that it needs has been stored */
  SLUICE_FAILED = 6     /* the model did not load, or the engine failed */
} sluice_status;

/* Why the calling thread's latest status other than SLUICE_OK and SLUICE_END came. Valid until its next such status. */
const char* sluice_error(void);

/* Such as "0.1.0". */
const char* sluice_version(void);

/* `name` is a folder, a GGUF file or a hub id. `flags` are those of `sluice serve`, ended by NULL; or just NULL. */
sluice_status sluice_open(const char* name, const char* const* flags, sluice_model** model);

/* The model's memory is released once its replies have been freed too. Accepts NULL. */
void sluice_close(sluice_model* model);

/* Zero all of it, set `size`, and then what you need. */
typedef struct sluice_options {
  size_t size;        /* sizeof(sluice_options) */
  const char* json;   /* any other fields of OpenAI's request, such as {"temperature": 0}; or NULL */
  int32_t max_tokens; /* 0 is the endpoint's default */
  int32_t stream;     /* nonzero: chunks as they are written; 0: the whole reply in one chunk */
} sluice_options;

typedef struct sluice_message {
  const char* role;
  const char* content;
} sluice_message;

/* Both start a reply as /v1/completions and /v1/chat/completions do, and return before its first token. They copy their
 * arguments. `options` may be NULL. So may `prompt` and `messages`, if `options->json` holds them instead. */
sluice_status sluice_complete(sluice_model* model, const char* prompt, const sluice_options* options,
                              sluice_reply** reply);
sluice_status sluice_chat(sluice_model* model, const sluice_message* messages, size_t count,
                          const sluice_options* options, sluice_reply** reply);

/* `json` is OpenAI's chunk or whole reply, and the rest is read from it, of its first choice. No string is NULL. */
typedef struct sluice_chunk {
  const char* json;
  const char* text;
  const char* reasoning;
  const char* finish_reason; /* empty until the choice ends */
  int32_t choice;
  int32_t prompt_tokens; /* this and the next are 0 until the last chunk */
  int32_t completion_tokens;
} sluice_chunk;

/* Waits for a chunk, which is valid until the next call on this reply. One thread at a time may read a reply. */
sluice_status sluice_next(sluice_reply* reply, const sluice_chunk** chunk);

/* Stops the reply's work. sluice_next then returns SLUICE_CANCELLED, also if it is waiting. Accepts NULL. */
void sluice_cancel(sluice_reply* reply);

/* Cancels what is unfinished. No other thread may be using the reply. Accepts NULL. */
void sluice_free_reply(sluice_reply* reply);

/* Embeds `count` texts as /v1/embeddings does, and waits. Stores the length of a vector, and the vectors, one after the
 * other, if they fit in `capacity` floats. With a `count` of 0 it only tells that length. Of `options` it reads `json`.
 */
sluice_status sluice_embed(sluice_model* model, const char* const* texts, size_t count, const sluice_options* options,
                           float* vectors, size_t capacity, size_t* dimensions);

/* Scores `count` documents against a query as /score does, and waits. `scores` takes one for each, in their order. */
sluice_status sluice_score(sluice_model* model, const char* query, const char* const* documents, size_t count,
                           const sluice_options* options, float* scores);

/* Both store the result's length, and the result if it fits in `capacity`. The text needs and gets no final zero. */
sluice_status sluice_tokenize(sluice_model* model, const char* text, size_t length, bool add_special_tokens,
                              int32_t* tokens, size_t capacity, size_t* count);
sluice_status sluice_detokenize(sluice_model* model, const int32_t* tokens, size_t count, char* text, size_t capacity,
                                size_t* length);

#ifdef __cplusplus
}
#endif

#endif
