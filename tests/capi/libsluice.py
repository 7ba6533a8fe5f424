"""include/sluice.h for ctypes, which releases the interpreter's lock in every call."""

import contextlib
import ctypes
import json
import os
from ctypes import POINTER, byref, c_bool, c_char_p, c_int32, c_size_t, c_void_p

import pytest
from programs import IN_FLOAT32, ON_CPU, program, sanitized

if sanitized() and "LD_PRELOAD" not in os.environ:
    pytest.skip("Python can load a sanitized library only with the sanitizer in LD_PRELOAD", allow_module_level=True)

FILE = program("sluice").parents[1] / "lib/libsluice.so.0"
OK, END, CANCELLED, INVALID, BUSY, TOO_SMALL, FAILED = range(7)


class Options(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("json", c_char_p), ("max_tokens", c_int32), ("stream", c_int32))


class Chunk(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("json", "text", "reasoning", "finish_reason")),
        *((name, c_int32) for name in ("choice", "prompt_tokens", "completion_tokens")),
    )


lib = ctypes.CDLL(FILE)
lib.sluice_error.restype = lib.sluice_version.restype = c_char_p
lib.sluice_chat.argtypes = (c_void_p, c_void_p, c_size_t, c_void_p, c_void_p)
lib.sluice_embed.argtypes = (c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_size_t, c_void_p)
lib.sluice_score.argtypes = (c_void_p, c_char_p, c_void_p, c_size_t, c_void_p, c_void_p)
lib.sluice_tokenize.argtypes = (c_void_p, c_char_p, c_size_t, c_bool, c_void_p, c_size_t, c_void_p)
lib.sluice_detokenize.argtypes = (c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, c_void_p)


class Failure(Exception):
    """Its args are the status and the message."""


def check(status):
    if status not in (OK, END):
        raise Failure(status, lib.sluice_error().decode())
    return status


def strings(*texts):
    return (c_char_p * (len(texts) + 1))(*(str(text).encode() for text in texts))


@contextlib.contextmanager
def opened(name, *flags):
    model, flags = c_void_p(), strings(*ON_CPU, IN_FLOAT32, "--max-model-len", 4096, *flags)
    check(lib.sluice_open(str(name).encode(), flags, byref(model)))
    try:
        yield model
    finally:
        lib.sluice_close(model)


def options(max_tokens=0, stream=False, **fields):
    return byref(Options(ctypes.sizeof(Options), json.dumps({"temperature": 0} | fields).encode(), max_tokens, stream))


def complete(model, prompt, **fields):
    reply = c_void_p()
    check(lib.sluice_complete(model, prompt.encode(), options(**fields), byref(reply)))
    return reply


def chat(model, turns, **fields):
    reply = c_void_p()
    pairs = strings(*(turn[key] for turn in turns for key in ("role", "content")))
    check(lib.sluice_chat(model, pairs, len(turns), options(**fields), byref(reply)))
    return reply


def chunks(reply):
    """Reads the reply to its end, and frees it."""
    chunk = POINTER(Chunk)()
    try:
        while check(lib.sluice_next(reply, byref(chunk))) == OK:
            yield {name: getattr(chunk.contents, name) for name, _ in Chunk._fields_}
    finally:
        lib.sluice_free_reply(reply)


def joined(read, field="text"):
    return b"".join(chunk[field] for chunk in read).decode()
