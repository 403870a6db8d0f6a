import sys

from offramp._cli import main

sys.exit(main())
