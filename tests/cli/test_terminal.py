"""Line editing in `sluice chat`, typed at a pseudo-terminal."""

import os
import pty
import select
import subprocess
import termios
import time

from programs import DENSE, ON_CPU, environment, program

LEFT, UP, BACKSPACE, CTRL_A, CTRL_D, CTRL_W = "\x1b[D", "\x1b[A", "\x7f", "\x01", "\x04", "\x17"
# The refusal shows what the message was.
ECHO = "--chat-template={{ raise_exception('<<' + messages[-1].content + '>>') }}"


def read_through(screen, end):
    shown = b""
    while not shown.endswith(end):
        assert select.select([screen], [], [], 60)[0], shown
        shown += os.read(screen, 1)
    return shown.decode()


def type_at_prompt(keyboard, keys):
    read_through(keyboard, b"\n> ")
    while termios.tcgetattr(keyboard)[3] & termios.ICANON:  # the prompt comes before the editor takes the keys
        time.sleep(0.01)
    os.write(keyboard, keys.encode())


def test_a_line_can_be_edited_and_recalled():
    keyboard, terminal = pty.openpty()
    command = [program("sluice"), "chat", DENSE, *ON_CPU, ECHO]
    env = environment({"TERM": "xterm", "LC_ALL": "C"})
    with subprocess.Popen(command, env=env, stdin=terminal, stdout=terminal, stderr=terminal) as chat:
        try:
            for keys, message in [
                (f"wörd{LEFT}l{CTRL_A}你好 ", "你好 wörld"),
                (f"{UP}{BACKSPACE * 4}ay", "你好 way"),
                (f"one two{CTRL_W}three\tfour", r"one three\x09four"),  # as the log writes a tab
            ]:
                type_at_prompt(keyboard, keys + "\r")
                read_through(keyboard, b"<<")
                assert read_through(keyboard, b">>") == message + ">>"
            type_at_prompt(keyboard, CTRL_D)
            assert chat.wait(timeout=60) == 0
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)
