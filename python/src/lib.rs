//! The Python binding of the Offramp engine.
