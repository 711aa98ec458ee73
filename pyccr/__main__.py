import sys

from pyccr.diagnosis import main

sys.exit(main())
