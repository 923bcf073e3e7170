"""From a file to token ids: files.py reads rows, shapes.py parses them, and chat.py applies the template."""
