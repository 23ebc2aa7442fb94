"""The page on states shows the table in states.py. `python -m tests.core.test_states_page` prints it anew."""

from pathlib import Path

from heartbeat.core.model.states import ENDED, FAILING, TABLE, UP, Flag, State
from tests.core.moves import may_move


def table():
    rows = [f"| `{state}` | {row.meaning} | {row.up:d} |" for state, row in TABLE.items()]
    return "\n".join(["| State | Meaning | `up` |", "|---|---|---|", *rows])


def diagram():
    """States with the same standing share a box, since an arrow for each pair would hide the picture."""
    boxes = {"up": UP, "down": FAILING - ENDED, "ended": ENDED}
    lines = ["```mermaid", "flowchart LR"]
    for name, states in boxes.items():
        lines.append(f'    {name}["{"<br>".join(state for state in State if state in states)}"]')
    for name, states in boxes.items():
        moves = {move for state in states for move in State if may_move(state, move)}
        lines += [
            f"    {name} --> {other}" for other, there in boxes.items() if other != name and moves & there
        ]
    return "\n".join([*lines, "```"])


def test_the_page_shows_the_states_their_moves_and_the_flags():
    page = (Path(__file__).parents[2] / "docs/reference/states.md").read_text()
    assert table() in page
    assert diagram() in page
    assert all(f"| `{flag}` |" in page for flag in Flag)


if __name__ == "__main__":
    print(table(), diagram(), sep="\n\n")
