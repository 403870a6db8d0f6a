//! Starts an engine, in this process or in the service.

use std::sync::Arc;

use offramp::binding::{Budget, Client, Opening, Session, Transport};
use offramp::config::Config;
use offramp::gpu::{Cuda, Device, Host};
use offramp::{Engine, Error, Parameter, Result, Settings};
use pyo3::FromPyObject;

use crate::calls::from_json;
use crate::config::optimizer_named;
use crate::memory::dtype_named;

/// A parameter's name, elements and type, and its role: "frozen", "trained", or "external" if the
/// script's own optimizer updates it.
pub type Shape = (String, usize, String, String);
/// The RAM that the other engines of the process hold: in all, and under the same `host_memory`.
pub type Held = (u64, u64);

/// The package passes these as a tuple.
#[derive(FromPyObject)]
pub struct Ranks {
    #[pyo3(item(0))]
    own: usize,
    #[pyo3(item(1))]
    in_all: usize,
    #[pyo3(item(2))]
    on_machine: usize,
    /// Those that share this one's cores.
    #[pyo3(item(3))]
    on_cores: usize,
}

pub enum Home {
    Embedded(Box<Session>),
    Service(Box<Client>),
}

pub struct Started {
    pub home: Home,
    pub device: Arc<dyn Device>,
    pub cuda_ordinal: Option<usize>,
}

impl Started {
    pub fn new(
        config: &Config,
        (optimizer, fresh_moment): (String, f32),
        (shapes, listing): (Vec<Shape>, String),
        cuda_ordinal: Option<usize>,
        ranks: Ranks,
        held: Held,
        outline: Vec<String>,
    ) -> Result<Self> {
        let mut settings = Settings::from(config).shared_by(ranks.on_machine, ranks.on_cores);
        settings.optimizer = optimizer_named(&optimizer)?;
        settings.initial_accumulator_value = fresh_moment;
        (settings.ram.held_bytes, settings.ram.held_under_cap_bytes) = held;
        let parameters = parameters_of(shapes)?;
        let device: Arc<dyn Device> = match cuda_ordinal {
            Some(ordinal) => Arc::new(Cuda::open(
                ordinal,
                Budget::of(&settings).pinned_ring_bytes(),
            )?),
            None => Arc::new(Host),
        };
        let Some(service) = &config.service else {
            let listing = from_json(&listing)?;
            let session =
                Engine::from_files(parameters, listing, &settings, device.clone())?.into();
            return Ok(Self {
                home: Home::Embedded(Box::new(session)),
                device,
                cuda_ordinal,
            });
        };
        // The service has another working directory.
        for folder in settings
            .swap_folder
            .iter_mut()
            .chain(&mut settings.weights_folder)
            .chain(&mut settings.further_swap_folders)
            .chain(&mut settings.further_weights_folders)
        {
            folder.path = std::path::absolute(&folder.path)
                .map_err(|cause| Error::Invalid(format!("{}: {cause}", folder.key)))?;
        }
        let job = service.job.clone();
        let opening = Opening {
            job,
            rank: ranks.own,
            ranks: ranks.in_all,
            outline,
            parameters,
            settings,
        };
        let client = Client::open(&service.socket, opening, device.clone())?;
        Ok(Self {
            home: Home::Service(Box::new(client)),
            device,
            cuda_ordinal,
        })
    }

    pub fn transport(&self) -> &dyn Transport {
        match &self.home {
            Home::Embedded(session) => &**session,
            Home::Service(client) => &**client,
        }
    }

    pub fn session(&self) -> Result<&Session> {
        match &self.home {
            Home::Embedded(session) => Ok(session),
            Home::Service(_) => Err(Error::Invalid("this engine is in a service".to_owned())),
        }
    }

    pub fn client(&self) -> Result<&Client> {
        match &self.home {
            Home::Embedded(_) => Err(Error::Invalid("this engine is in no service".to_owned())),
            Home::Service(client) => Ok(client),
        }
    }
}

pub fn parameters_of(shapes: Vec<Shape>) -> Result<Vec<Parameter>> {
    let parameters = shapes.into_iter().map(|(name, elements, dtype, role)| {
        let mut parameter = Parameter::new(name, elements, dtype_named(&dtype)?);
        (parameter.trainable, parameter.is_external) = (role != "frozen", role == "external");
        Ok(parameter)
    });
    parameters.collect()
}
