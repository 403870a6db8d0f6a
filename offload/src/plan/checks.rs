//! Whether the arguments of a call suit the planned parameters.

use offramp_simd::Dtype;

use super::{Parameter, Plan};
use crate::base::{Error, Result};
use crate::optim::{Field, Group};

impl Plan {
    pub(crate) fn check_groups(&self, groups: &[Group]) -> Result<()> {
        let (given, wanted) = (groups.len(), self.parameters().len());
        if given != wanted {
            return Err(Error::Invalid(format!(
                "{given} groups for {wanted} parameters"
            )));
        }
        let planned = self.optimizer;
        for (group, parameter) in groups.iter().zip(self.parameters()) {
            if parameter.trainable && group.optimizer() != planned {
                return Err(Error::Invalid(format!(
                    "the group of '{}' is for {}, but Settings::optimizer is {planned}",
                    parameter.name,
                    group.optimizer()
                )));
            }
        }
        groups.iter().try_for_each(Group::check)
    }

    pub(crate) fn parameter(&self, index: usize) -> Result<&Parameter> {
        let all = self.parameters();
        all.get(index)
            .ok_or_else(|| Error::Invalid(format!("no parameter {index}: there are {}", all.len())))
    }

    pub(crate) fn check_trainable(&self, parameter: usize) -> Result<()> {
        match self.parameter(parameter)? {
            Parameter {
                trainable: true, ..
            } => Ok(()),
            Parameter { name, .. } => Err(Error::Invalid(format!("'{name}' is frozen"))),
        }
    }

    pub(crate) fn check_whole(
        &self,
        parameter: usize,
        len_bytes: usize,
        dtype: Dtype,
    ) -> Result<()> {
        let Parameter { name, elements, .. } = self.parameter(parameter)?;
        if len_bytes == elements * dtype.size_bytes() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "'{name}' has {elements} elements, which are not {len_bytes} bytes of {dtype}"
        )))
    }

    pub(crate) fn check_kept(&self, parameter: usize, field: Field) -> Result<()> {
        self.check_trainable(parameter)?;
        let moments = self.moments_of(self.parameter(parameter)?);
        if field == Field::Master || moments.contains(&field) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{} keeps no {field:?}",
            self.optimizer
        )))
    }
}
