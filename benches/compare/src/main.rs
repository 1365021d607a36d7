//! Runs one workload against one server on loopback, and prints its figures as JSON. `../run` and `../../wide` drive
//! it.

mod monitor;
mod protocol;
mod socket;
mod verifier;
mod workload;

use anyhow::{Context, Result, bail};
use protocol::{haip::Haip, nats::Nats, nchan::Nchan, socketio::SocketIo};
use workload::{Job, run};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [protocol, workload, port, pids @ ..] = &args[..] else {
        bail!("usage: haip-compare PROTOCOL[:VARIANT] WORKLOAD[:CONVERSATIONS[:FRAMES]] PORT PID...");
    };
    let pids = pids.iter().map(|pid| pid.parse()).collect::<Result<_, _>>()?;
    let (protocol, variant) = protocol.split_once(':').unwrap_or((protocol, ""));
    let mut words = workload.split(':');
    let workload = words.next().unwrap_or_default();
    let sizes = words.map(str::parse).collect::<Result<_, _>>().context("a size must be a number above zero")?;
    let job = Job { workload, sizes, variant, port: port.parse()?, pids };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = tokio::task::LocalSet::new().block_on(&runtime, async {
        match protocol {
            "haip" => run::<Haip>(job).await,
            "nats" => run::<Nats>(job).await,
            "nchan" => run::<Nchan>(job).await,
            "socketio" => run::<SocketIo>(job).await,
            _ => bail!("unknown protocol {protocol}"),
        }
    })?;
    println!("{report}");
    Ok(())
}
