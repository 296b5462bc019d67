"""The compiler's data: frozen values, their printers and their verifiers. Nothing here knows fx or CUDA."""
