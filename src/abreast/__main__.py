"""`python -m abreast`."""

import sys

from abreast._cli import main

sys.exit(main())
