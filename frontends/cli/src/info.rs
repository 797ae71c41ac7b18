//! `anyccl info`: the plugins, devices, ports and settings that a rank would get here.

use std::io::{self, Write};

use anyccl::Contents::{Devices, Ports};
use anyccl::{PluginReport, Runtime, Settings};
use anyccl_plugin_api::abi::{self, DeviceProperties, PortProperties, Text};
use anyccl_suite::Output;
use anyhow::Result;
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Only print the JSON Schema of the settings file, with the options of the plugins that are
    /// here
    #[arg(long, conflicts_with = "json")]
    schema: bool,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let mut out = Output;
    if arguments.schema {
        // Whoever asks for the schema may be mending the file.
        let settings =
            Settings::load().or_else(|_| Settings::load_with(&[("ANYCCL_CONFIG", "")]))?;
        return Ok(write!(out, "{}", Runtime::new(settings)?.schema())?);
    }
    let runtime = Runtime::from_env()?;
    match arguments.json {
        true => Ok(writeln!(out, "{:#}", report_json(&runtime))?),
        false => Ok(write_report(&mut out, &runtime)?),
    }
}

fn write_report(out: &mut impl Write, runtime: &Runtime) -> io::Result<()> {
    let settings = runtime.settings();
    let plugins = runtime.plugins();
    let version = env!("CARGO_PKG_VERSION");
    let host = settings.host();
    writeln!(out, "anyccl {version} on host {host}\n\nPlugins")?;
    for plugin in &plugins {
        write_plugin(out, plugin)?;
        for option in runtime.option_report(&plugin.name) {
            let variable = format!("{}={}", option.name, option.value);
            writeln!(out, "    option {variable} ({})", option.origin)?;
        }
    }
    for (path, reason) in runtime.skipped_files() {
        let path = path.display().to_string();
        if plugins.iter().all(|plugin| plugin.origin != path) {
            writeln!(out, "  {path}\n    skipped: {reason}")?;
        }
    }
    let transports = runtime.transport_names();
    let transports = transports.unwrap_or_else(|error| vec![format!("none: {error}")]);
    write_list(out, "Transports, best first", &transports)?;
    let title = "Rules, of which the first that matches applies";
    write_list(out, title, &rules(settings))?;
    write_list(out, "Without effect", &runtime.slips())?;
    writeln!(out, "\nSettings")?;
    for each in settings.report() {
        writeln!(out, "  {}={} ({})", each.name, each.value, each.origin)?;
        writeln!(out, "    {}", each.meaning)?;
    }
    Ok(())
}

fn report_json(runtime: &Runtime) -> Value {
    let settings = runtime.settings();
    let plugins = runtime.plugins();
    let skipped = runtime.skipped_files().into_iter();
    let skipped = skipped.map(|(path, why)| json!({"path": path.to_string_lossy(), "reason": why}));
    let transports = runtime.transport_names();
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "host": settings.host(),
        "plugins": plugins.iter().map(|each| plugin_json(runtime, each)).collect::<Value>(),
        "skipped_files": skipped.collect::<Value>(),
        "transports": transports.as_deref().unwrap_or_default(),
        "transports_error": transports.as_ref().err().map(ToString::to_string),
        "rules": rules(settings),
        "without_effect": runtime.slips(),
        "settings": settings.report(),
    })
}

fn rules(settings: &Settings) -> Vec<String> {
    let rules = settings.policy().rules;
    rules.iter().map(ToString::to_string).collect()
}

fn write_list(out: &mut impl Write, title: &str, lines: &[String]) -> io::Result<()> {
    if !lines.is_empty() {
        writeln!(out, "\n{title}")?;
    }
    lines.iter().try_for_each(|line| writeln!(out, "  {line}"))
}

fn write_plugin(out: &mut impl Write, plugin: &PluginReport) -> io::Result<()> {
    let title = format!("{} {}", plugin.name, plugin.version);
    writeln!(out, "  {} ({})", title.trim_end(), plugin.origin)?;
    let contents = match &plugin.contents {
        Ok(contents) => contents,
        Err(reason) => return writeln!(out, "    skipped: {reason}"),
    };
    let (Devices { capabilities, .. } | Ports { capabilities, .. }) = contents;
    let lines: Vec<_> = match contents {
        Devices { devices, .. } => devices.iter().enumerate().map(device_line).collect(),
        Ports { ports, .. } => ports.iter().enumerate().map(port_line).collect(),
    };
    if !capabilities.is_empty() {
        writeln!(out, "    capabilities: {}", capabilities.join(", "))?;
    }
    lines
        .iter()
        .try_for_each(|line| writeln!(out, "    {line}"))
}

fn device_line((ordinal, device): (usize, &DeviceProperties)) -> String {
    format!(
        "device {ordinal}: {}{}, lanes: {}, about {:.1} GB/s to host memory",
        device.name,
        at(&device.pci_address),
        device.lanes,
        device.host_speed as f64 / 1e9,
    )
}

fn port_line((number, port): (usize, &PortProperties)) -> String {
    let local = port.flags & abi::PORT_IS_LOCAL != 0;
    format!(
        "port {number}: {}{}, streams: {}, about {:.1} GB/s and {:.1} us{}",
        port.name,
        at(&port.pci_address),
        port.streams,
        port.speed as f64 / 1e9,
        f64::from(port.latency_ns) / 1e3,
        if local { ", this host only" } else { "" },
    )
}

fn at(pci_address: &Text) -> String {
    match pci_address.to_string().as_str() {
        "" => String::new(),
        address => format!(" at {address}"),
    }
}

fn plugin_json(runtime: &Runtime, plugin: &PluginReport) -> Value {
    let mut value = match &plugin.contents {
        Err(reason) => json!({ "skipped": reason.to_string() }),
        Ok(Devices { devices, .. }) => {
            json!({"devices": Value::from_iter(devices.iter().map(device_json))})
        }
        Ok(Ports { ports, .. }) => json!({"ports": Value::from_iter(ports.iter().map(port_json))}),
    };
    if let Ok(Devices { capabilities, .. } | Ports { capabilities, .. }) = &plugin.contents {
        value["capabilities"] = json!(capabilities);
    }
    value["name"] = json!(plugin.name);
    value["version"] = json!(plugin.version);
    value["origin"] = json!(plugin.origin);
    value["options"] = json!(runtime.option_report(&plugin.name));
    value
}

fn device_json(device: &DeviceProperties) -> Value {
    json!({
        "name": device.name.to_string(),
        "id": device.id.to_string(),
        "pci_address": device.pci_address.to_string(),
        "is_host": device.flags & abi::DEVICE_IS_HOST != 0,
        "time_sliced": device.flags & abi::DEVICE_IS_TIME_SLICED != 0,
        "lanes": device.lanes,
        "lane_speed": device.lane_speed,
        "host_speed": device.host_speed,
        "peer_speed": device.peer_speed,
    })
}

fn port_json(port: &PortProperties) -> Value {
    json!({
        "name": port.name.to_string(),
        "pci_address": port.pci_address.to_string(),
        "domain": port.domain.to_string(),
        "local": port.flags & abi::PORT_IS_LOCAL != 0,
        "streams": port.streams,
        "threads": port.threads,
        "latency_ns": port.latency_ns,
        "speed": port.speed,
    })
}
