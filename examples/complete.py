"""Streams a prompt's continuation through ctypes: python3 complete.py MODEL PROMPT [FLAG...]"""

import sys
from ctypes import CDLL, POINTER, Structure, byref, c_char_p, c_int32, c_size_t, c_void_p, sizeof

OK, END = 0, 1


class Options(Structure):
    _fields_ = (("size", c_size_t), ("json", c_char_p), ("max_tokens", c_int32), ("stream", c_int32))


class Chunk(Structure):
    _fields_ = (("json", c_char_p), ("text", c_char_p))  # the library owns it, so the rest can be left out


sluice = CDLL("libsluice.so.0")
sluice.sluice_error.restype = c_char_p


def check(status: int) -> int:
    if status not in (OK, END):
        sys.exit(sluice.sluice_error().decode(errors="replace"))
    return status


name, prompt, *flags = (argument.encode() for argument in sys.argv[1:])
options = Options(size=sizeof(Options), json=b'{"temperature": 0}', max_tokens=64, stream=1)
model, reply, chunk = c_void_p(), c_void_p(), POINTER(Chunk)()

check(sluice.sluice_open(name, (c_char_p * (len(flags) + 1))(*flags), byref(model)))
check(sluice.sluice_complete(model, prompt, byref(options), byref(reply)))
while check(sluice.sluice_next(reply, byref(chunk))) == OK:
    print(chunk.contents.text.decode(), end="", flush=True)
print()
sluice.sluice_free_reply(reply)
sluice.sluice_close(model)
