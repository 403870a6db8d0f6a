//! An Adam engine whose state lives in RAM or on NVMe.
