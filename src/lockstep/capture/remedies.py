"""What the user can do about a break or a recompilation. The first row with a phrase that is in the reason applies."""

from __future__ import annotations

from collections.abc import Mapping

from lockstep.errors import Location, is_users_file

Table = Mapping[tuple[str, ...], str]

_MOVE = "Move it before the forward pass or after the update, or out of the compiled function."
_OUT_OF_REACH = (
    "This is inside a library, so look for an option that turns that code off. The results are not affected."
)

# These hold even if the compiled code is not the user's own.
WHEREVER: Table = {
    ("internal fault",): "This is a bug in Lockstep. LOCKSTEP_STRICT=1 gives a traceback to report.",
    ("before it could raise",): "Nothing needs changing: the step was whole, and the next such error comes on time.",
    ("too small",): "Nothing needs changing. To gain more, compile a function that does more work between breaks.",
    ("DistributedDataParallel", "FSDP", "DTensors", "each rank", "might communicate"): (
        "Nothing needs changing: communication always runs between graphs."
    ),
    ("decoding loop",): "Nothing needs changing, unless the loop's own lines do heavy work: move that to a function.",
    ("generate() runs", "leaves an inference mode", "only the closure"): "Nothing needs changing.",
    ("ran out of memory",): "Use a smaller batch.",
    ("is active",): "Make the call outside that block, or compile the function that opens it.",
    ("this PyTorch lacks",): "Use a release of PyTorch that Lockstep's docs/install.md lists, or a newer Lockstep.",
    ("the backend ",): 'Fix that backend, or use backend="fuse".',
    ("only the fuse backend",): 'Use backend="fuse" without `check`.',
    ("triton package",): "Install triton.",
}
IN_A_LIBRARY: Table = {
    ("keeps having to record",): (
        "Call it with fewer kinds of input and fewer settings. Those that are already compiled stay compiled."
    ),
}
IN_OWN_CODE: Table = {
    ("lockstep.disable",): "If that is intended, it costs least before the forward pass or after the update.",
    ("each round of this loop",): "Nothing needs changing, though it is quicker to compile the loop's body.",
    ("rounds of a loop",): "Pad to a few fixed lengths, or use nn.GRU or nn.LSTM for a recurrence.",
    ("outside the call",): "Put the forward pass in the same compiled function as backward().",
    ("branch on a tensor",): "Choose between the results with torch.where, or branch after the update.",
    ("depends on the data",): "Keep the shape fixed: mask with torch.where or masked_fill, or pass the size.",
    ("exact value of an integer",): "Keep the value in a tensor, or work it out before the compiled function.",
    ("exact value of a float",): "Keep the value in a tensor.",
    (".shape was",): "Pad the inputs to a few sizes, or leave out dynamic=False.",
    (
        "keeps changing",
        "keeps having to record",
    ): "Pass that value as a tensor, or use it outside the compiled function.",
    ("could be caught",): "Move the output out of the `try` block.",
    ("TorchScript",): "Call the Python function or module that it was made from.",
    ("subclasses of Tensor",): "Pass a plain tensor.",
    ("NumPy", "numpy"): f"Do this with torch operations. Or {_MOVE[0].lower()}{_MOVE[1:]}",
    ("looks at the frames",): "Pass the value as an argument.",
    ("it advances a",): "Fetch the item outside the compiled function, and pass it in.",
    ("is dropped inside",): "Run the generator to its end, or close it.",
    ("whose data it has just set", "sets a tensor's data", "sets the data"): "Use copy_ in place of setting .data.",
    ("in place", "would have to copy"): "Compute a new tensor, as in `x = x + y`, in place of writing to this one.",
    ("is not compiled", "are not compiled", "is not supported", "around this line"): (
        "Write this with other operators, or move it out of the compiled function."
    ),
    ("ran this call eagerly",): "Nothing needs changing, unless lockstep.stats(f).compiled stays False.",
}
SIZES: Table = {
    (
        ".shape was",
        "don't satisfy",
        "an input is ",
    ): "A size that has changed stays symbolic. If this goes on, pad to a few sizes.",
}
VALUES: Table = {
    ("branch on a tensor",): "Each outcome is compiled once. torch.where needs only one program.",
    ("the value of ",): "Each value is compiled once. If it keeps changing, pass it as a tensor.",
}


def for_break(reason: str, where: Location | None) -> str:
    table, usual = (IN_A_LIBRARY, _OUT_OF_REACH) if _is_out_of_reach(where) else (IN_OWN_CODE, _MOVE)
    return _find(WHEREVER, reason) or _find(table, reason) or usual


def for_recompilation(reason: str, where: Location | None) -> str:
    if _is_out_of_reach(where):
        return _find(SIZES, reason) or "This is a library's own state. Each that it takes is compiled once."
    usual = "Each state is compiled once. If this goes on, keep it the same between calls."
    return _find(SIZES, reason) or _find(VALUES, reason) or usual


def _is_out_of_reach(where: Location | None) -> bool:
    """Whether it is a library's line, in a compiled call that has none of the user's."""
    return where is not None and not (where.origin or is_users_file(where.file))


def _find(table: Table, reason: str) -> str | None:
    return next((remedy for phrases, remedy in table.items() if any(each in reason for each in phrases)), None)
