"""Small ints are copied by writing to their memory, which a check at start-up has to allow."""

from lockstep.capture import values


def test_each_small_int_gets_an_equal_copy_of_its_own():
    assert values.CAN_COPY_INTS
    for number in range(-6, 258):
        copy = values.SCALARS[int](number)
        assert copy is not number
        assert (copy, hash(copy), str(copy), bool(copy)) == (number, hash(number), str(number), bool(number))


def test_the_check_notices_another_layout(monkeypatch):
    monkeypatch.setattr(values, "_SMALL_INT_FLAG", values._SMALL_INT_FLAG ^ 4)
    assert not values._ints_have_known_layout()
