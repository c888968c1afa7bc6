import sys

from zellige._command import main

sys.exit(main())
