"""The C++ backend. `memory` and `threads` work even where its extension, `_native`, does not."""
