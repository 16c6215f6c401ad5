"""Fine-tuning. `launch`, `out_folder`, `record`, `stopping`, `torchrun` and `trainers` import without torch."""

import logging

# peft imports it in every run, and on some CPUs it then warns of a kernel for 4-bit inference.
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
