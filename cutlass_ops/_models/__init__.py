"""`optimize`, and what the library knows of transformers' models, peft and TRL."""
