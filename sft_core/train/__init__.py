"""Fine-tuning. `launch.py` starts a run, `job.py` plans it, and `trainer.py` has its steps.

`launch`, `out_folder`, `record`, `root_cause`, `stopping`, `torchrun` and `with_loader` import without torch.
"""

import logging

# peft imports it in every run, and on some CPUs it then warns of a kernel for 4-bit inference.
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
