use std::ffi::CStr;
use std::ptr::null;

use crate::abi::{self, OptionEntry};

/// The extension `options`, for a device or a net; see [`abi::OptionTable`].
///
/// ```
/// use anyccl_plugin_api::{Options, PluginOption};
///
/// struct Fabric;
///
/// impl Options for Fabric {
///     const OPTIONS: &[PluginOption] = &[
///         PluginOption::integer(c"queues", c"Queues for each link. Unset: 1")
///             .or_variable(c"NCCL_FABRIC_QUEUES"),
///         PluginOption::choice(c"polling", c"busy,sleep", c"How to wait. Unset: `sleep`"),
///     ];
/// }
/// ```
pub trait Options {
    /// The options that it reads with [`Host::setting`](crate::Host::setting).
    const OPTIONS: &'static [PluginOption];
    /// Other names by which `NCCL_NET` selects it, separated by commas.
    const ALIASES: &'static CStr = c"";
    /// `ROLE_*` bits.
    const ROLES: u32 = 0;
}

/// The declaration of one option. Its text is static, as the ABI demands.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct PluginOption(OptionEntry);

type Static = &'static CStr;

impl PluginOption {
    /// An option of an `OPTION_*` kind that has no choices.
    pub const fn new(name: Static, kind: u32, description: Static) -> Self {
        Self(OptionEntry {
            name: name.as_ptr(),
            kind,
            description: description.as_ptr(),
            choices: null(),
            variable: null(),
        })
    }

    /// A whole number.
    pub const fn integer(name: Static, description: Static) -> Self {
        Self::new(name, abi::OPTION_INTEGER, description)
    }

    /// One of `choices`, which are separated by commas.
    pub const fn choice(name: Static, choices: Static, description: Static) -> Self {
        let mut option = Self::new(name, abi::OPTION_CHOICE, description);
        option.0.choices = choices.as_ptr();
        option
    }

    /// The same option, which takes the value of an `NCCL_*` variable if it has none of its own.
    pub const fn or_variable(mut self, variable: Static) -> Self {
        self.0.variable = variable.as_ptr();
        self
    }
}
