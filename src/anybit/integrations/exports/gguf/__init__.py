"""One GGUF file, for llama.cpp and Ollama."""
