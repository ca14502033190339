from holdlight_trainer.cli import main

raise SystemExit(main())
