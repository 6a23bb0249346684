import sys

from avalanche_dgp.cli import main

sys.exit(main())
