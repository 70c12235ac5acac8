"""Messages that no pattern knows by heart are told apart by what they speak of."""

import pytest

from tests.diagnose.support import error, ids_for


@pytest.mark.parametrize(
    ("message", "card_id"),
    [
        ("RuntimeError: grid_sampler(): expected grid and input to have same batch size", "shape-mismatch"),
        ("RuntimeError: batch1 must be a 3D tensor", "shape-mismatch"),
        ("RuntimeError: scatter(): Expected dtype float32 for src, but got Half", "dtype-mismatch"),
        ("RuntimeError: boxes must be a CUDA tensor", "device-mismatch"),
    ],
)
def test_an_unseen_message_of_torch(message, card_id):
    assert ids_for(error(message)) == [card_id]


def test_a_librarys_own_check_of_a_size_counts_only_inside_a_model():
    message = "AssertionError: The patch height (256) doesn't match the grid (224)."
    assert ids_for(error(message).replace("in main", "in forward")) == ["shape-mismatch"]
    assert not ids_for(error(message))


@pytest.mark.parametrize(
    "message",
    [
        "RuntimeError: dictionary changed size during iteration",
        "RuntimeError: view size is not compatible with input tensor's size and stride",
        "RuntimeError: world size must match the number of inputs",
        "RuntimeError: Expected one of cpu, cuda device type at start of device string: gpu",
        "RuntimeError: Boolean value of Tensor with more than one value is ambiguous",
        "TypeError: unsupported operand type(s) for +: 'float' and 'str'",
    ],
)
def test_the_same_words_in_another_sense_are_innocent(message):
    assert not ids_for(error(message))
