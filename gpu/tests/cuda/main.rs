//! The CUDA device and NCCL, through cudarc, against the double.

mod collectives;
mod failures;
mod pinning;
mod strictness;
mod support;
mod threads;
mod transfers;
