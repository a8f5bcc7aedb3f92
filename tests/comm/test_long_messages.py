"""Messages of more bytes than MPI's counts hold, such as a stage's largest chunk of rows."""

from harness import LONG, mpirun, program

INT_MAX = 2**31 - 1


@LONG
def test_messages_arrive_whole_in_room_for_a_longer_one():
    sizes = [5, INT_MAX, INT_MAX + 1, INT_MAX + 12345]
    result = mpirun("-np", 2, program("check_long_messages"), sizes[-1] + 7, *sizes)
    assert result.stdout.splitlines() == [f"{size} arrived, {size} right" for size in sizes]
