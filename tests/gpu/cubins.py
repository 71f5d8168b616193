"""Compiles ahead of time what the interpreter runs."""

from lockstep.kernels.triton import build

CAPABILITIES = (80, 90)


def require_cubins(source):
    for capability in CAPABILITIES:
        compiled = build.cubin(source, capability)
        assert compiled.asm["cubin"].startswith(b"\x7fELF"), source.text
        assert f".target sm_{capability}" in compiled.asm["ptx"], source.text


def compiling(build_for_interpreter):
    def both(device, sources):
        for source in sources:
            require_cubins(source)
        return build_for_interpreter(device, sources)

    return both
