import re
import subprocess

import pytest
from programs import program, sanitized


@pytest.mark.skipif(sanitized(), reason="sanitizers bring libraries of their own")
def test_the_program_needs_only_libc_libm_and_openssl():
    section = subprocess.check_output(["readelf", "--dynamic", program("sluice")], text=True)
    needed = {name for name in re.findall(r"\(NEEDED\).*\[(.+)\]", section) if not name.startswith("ld-linux")}
    assert "libc.so.6" in needed
    assert needed <= {"libc.so.6", "libm.so.6", "libcrypto.so.3", "libssl.so.3"}
