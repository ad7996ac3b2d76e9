"""An example back end: kernels, a runtime that calls them, and the scopefuse plugin that emits them."""
