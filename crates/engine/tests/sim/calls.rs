//! Calls from one node's program to another's.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use async_trait::async_trait;
use mica_engine::{CallError, CallHandler, PeerError};
use mica_format::record::Holder;
use mica_testkit::MIB;
use mica_testkit::sim::{Options, simulate};
use tokio::time::{Instant, sleep};

use crate::*;

/// Answers with the call itself, after as many minutes as its first byte says.
#[derive(Default)]
struct Echo {
    answered: AtomicU64,
}

#[async_trait]
impl CallHandler for Echo {
    async fn answer(&self, _: &Holder, call: &[u8]) -> Vec<u8> {
        sleep(seconds(60 * u64::from(call[0]))).await;
        self.answered.fetch_add(1, SeqCst);
        call.into()
    }
}

async fn two_nodes(world: &World) -> (SimNode, SimNode, Arc<Echo>) {
    let caller = world.peer("a", Options::default()).await;
    let (callee, echo) = (world.peer("a", Options::default()).await, Arc::<Echo>::default());
    callee.engine().peers().answer_calls(echo.clone());
    sleep(seconds(1)).await;
    (caller, callee, echo)
}

async fn call(from: &SimNode, to: &SimNode, call: &[u8]) -> Result<Vec<u8>, CallError> {
    from.engine().peers().send_call(to.holder.node, call.into()).await
}

#[test]
fn call_may_take_an_hour_and_has_a_limit_of_size() {
    simulate(1, async |world| {
        let (caller, callee, echo) = two_nodes(&world).await;
        assert_eq!(call(&caller, &callee, &[60]).await, Ok(vec![60]));
        assert_eq!(call(&caller, &callee, &vec![0; MIB]).await.map(|it| it.len()), Ok(MIB));
        for (from, to, len) in [(&caller, &callee, 2 * MIB), (&callee, &caller, 1)] {
            let outcome = call(from, to, &vec![0; len]).await;
            assert!(matches!(outcome, Err(CallError::NotSent(PeerError::Refused(_)))));
        }
        assert_eq!(echo.answered.load(SeqCst), 2);
    });
}

#[test]
fn caller_gives_up_on_silence_and_only_a_call_that_was_sent_runs() {
    simulate(1, async |world| {
        let (caller, callee, echo) = two_nodes(&world).await;
        let (request, began) = ([2], Instant::now());
        let cut = async {
            sleep(seconds(30)).await;
            world.net.cut(&callee.address(), &caller.address());
        };
        let (outcome, ()) = tokio::join!(biased; call(&caller, &callee, &request), cut);
        assert_eq!(outcome, Err(CallError::Interrupted(PeerError::Silent)));
        assert!(began.elapsed() < seconds(36));

        assert_eq!(call(&caller, &callee, &[0]).await, Err(CallError::NotSent(PeerError::Silent)));
        world.net.heal();
        sleep(seconds(300)).await;
        assert_eq!(echo.answered.load(SeqCst), 1);
    });
}
