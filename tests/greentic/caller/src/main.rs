//! Runs flows on Greentic's own engine, dispatcher, listener and resumer.
//!
//! Usage: caller NATS_URL SCRATCH_FOLDER FLOW_FILE...
//!
//! Each line of standard input is a user's message, as an `IngressEnvelope` in JSON. The program prints a line of
//! JSON when it is ready, when the flow has taken a message, and when the flow has taken a response.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use greentic_runner_host::config::HostConfig;
use greentic_runner_host::engine::runtime::StateMachineRuntime;
use greentic_runner_host::pack::PackRuntime;
use greentic_runner_host::runner::agent_node::DwAgentDispatch;
use greentic_runner_host::runner::dispatch_listener::{SessionResumer, run_response_listener};
use greentic_runner_host::runner::engine::FlowEngine;
use greentic_runner_host::runner::remote_dispatch::NatsDispatcher;
use greentic_runner_host::runner::runtime_session_resumer::RuntimeSessionResumer;
use greentic_runner_host::{secrets, storage};
use greentic_types::{TenantCtx, encode_pack_manifest};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader, stdin};

/// Greentic's resumer, which also prints each response that it was given.
struct ReportingResumer(RuntimeSessionResumer);

#[async_trait::async_trait]
impl SessionResumer for ReportingResumer {
    async fn resume(&self, tenant: TenantCtx, correlation_id: &str, response: Value) -> Result<()> {
        let outcome = self.0.resume(tenant, correlation_id, response.clone()).await;
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        println!("{}", json!({"event": "resumed", "response": response, "error": error}));
        outcome
    }
}

/// Writes an unpacked pack that holds the flows.
fn write_pack(folder: &Path, flow_files: &[String]) -> Result<()> {
    let mut flows = Vec::new();
    for file in flow_files {
        let flow = greentic_flow::compile_ygtc_file(Path::new(file))?;
        flows.push(json!({"id": flow.id, "kind": flow.kind, "flow": flow}));
    }
    let manifest = serde_json::from_value(json!({
        "schema_version": "pack-v1", "pack_id": "shop", "version": "1.0.0",
        "kind": "application", "publisher": "aw-serve", "flows": flows,
    }))?;
    Ok(std::fs::write(folder.join("manifest.cbor"), encode_pack_manifest(&manifest)?)?)
}

async fn start_runner(folder: &Path, nats: async_nats::Client) -> Result<StateMachineRuntime> {
    let bindings = folder.join("bindings.yaml");
    std::fs::write(&bindings, "tenant: acme")?;
    let config = Arc::new(HostConfig::load_from_path(bindings)?);
    let (secrets, wasi, resolution) = (secrets::default_manager()?, Default::default(), Default::default());
    let pack =
        PackRuntime::load(folder, config.clone(), None, None, None, None, wasi, secrets.clone(), None, false, resolution);

    let mut engine = FlowEngine::new(vec![Arc::new(pack.await?)], config.clone()).await?;
    engine.set_remote_dispatch_handler(Arc::new(NatsDispatcher::new(nats)));
    engine.set_dw_agent_dispatch(DwAgentDispatch::Nats);

    let waits = storage::new_session_store();
    let sessions = storage::session::session_host_from(waits.clone());
    let state = storage::state::state_host_from(storage::state::new_state_store());
    let engine = Arc::new(engine);
    StateMachineRuntime::from_flow_engine(config, engine, Default::default(), sessions, waits, state, secrets, None, None)
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, folder, flow_files @ ..] = arguments.as_slice() else {
        bail!("usage: caller NATS_URL SCRATCH_FOLDER FLOW_FILE...");
    };
    let folder = PathBuf::from(folder);
    write_pack(&folder, flow_files)?;
    let nats = async_nats::connect(url).await?;
    let runner = Arc::new(start_runner(&folder, nats.clone()).await?);
    let resumer = Arc::new(ReportingResumer(RuntimeSessionResumer::new(runner.clone())));
    tokio::spawn(run_response_listener(nats, "agentic".into(), resumer));
    println!("{}", json!({"event": "ready"}));

    let mut lines = BufReader::new(stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        let output = runner.handle(serde_json::from_str(&line)?).await?;
        println!("{}", json!({"event": "handled", "output": output}));
    }
    Ok(())
}
