from aiter_lite.cli import main

raise SystemExit(main())
