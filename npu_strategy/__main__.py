from npu_strategy.cli import main

raise SystemExit(main())
