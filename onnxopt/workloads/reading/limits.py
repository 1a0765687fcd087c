"""How large a spec may be. `docs/cases.md` lists these."""

FILE_BYTES = 16 << 20
CASES = 10_000  # in one file, with its grids expanded
VALUES = 2_000_000  # read from one file, counting each point of a grid anew
VALUES_PER_NODE = 10  # what building one ONNX node counts for
LOG_LINES = 200_000
ROW_CHARACTERS = 20_000
TEXT_CHARACTERS = 1_000  # of a name, a tag or an expression
CHAIN_LINKS = 32
GRID_AXES = 32
METRICS = 16  # of one case
RANK = 8
LIST_ATTRIBUTE = 256  # items
ELEMENTS = 1 << 40  # of one tensor
TILE_CHOICES = 8  # for each knob
