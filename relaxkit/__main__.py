"""`python -m relaxkit`."""

import sys

from relaxkit.cli import main

if __name__ == "__main__":
    sys.exit(main())
