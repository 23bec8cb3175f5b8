import sys

from relrecall.cli import main

sys.exit(main())
