"""`optimize`, and all that the library knows of transformers outside its benchmark."""
