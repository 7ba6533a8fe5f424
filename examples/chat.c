/* Streams a model's answer to one question: chat MODEL QUESTION [FLAG...] */
#include <sluice.h>
#include <stdio.h>

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s MODEL QUESTION [FLAG...]\n", argv[0]);
    return 2;
  }
  const sluice_message question = {"user", argv[2]};
  const sluice_options options = {.size = sizeof options, .json = "{\"temperature\": 0}", .stream = 1};
  sluice_model* model = NULL;
  sluice_reply* reply = NULL;
  const sluice_chunk* chunk = NULL;

  sluice_status status = sluice_open(argv[1], (const char* const*)argv + 3, &model);
  if (status == SLUICE_OK) status = sluice_chat(model, &question, 1, &options, &reply);
  while (status == SLUICE_OK && (status = sluice_next(reply, &chunk)) == SLUICE_OK) {
    fputs(chunk->text, stdout);
    fflush(stdout);
  }
  if (status == SLUICE_END) {
    putchar('\n');
  } else {
    fprintf(stderr, "%s\n", sluice_error());
  }
  sluice_free_reply(reply);
  sluice_close(model);
  return status != SLUICE_END;
}
