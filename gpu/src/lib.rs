//! Moves gradients and weights between a device and the host.
