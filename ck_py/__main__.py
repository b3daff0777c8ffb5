"""`python -m ck_py`, the same as `ck-py`."""

import sys

from ._cli import main

if __name__ == "__main__":
    sys.exit(main())
