//! The CUDA device and NCCL, against the double.

mod collectives;
mod failures;
mod loading;
mod pinning;
mod spilling;
mod strictness;
mod support;
mod threads;
mod transfers;
