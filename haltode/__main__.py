import sys

from haltode.cli import main

sys.exit(main())
