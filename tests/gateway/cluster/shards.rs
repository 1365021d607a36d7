use super::*;
use futures::future::join_all;

/// Moves the shard that has the only conversation to the front, and returns the key of its log.
async fn move_owning_shard_to_front(shards: &mut [Redis]) -> String {
    let logs = join_all(shards.iter().map(|shard| shard.query::<Vec<String>>("KEYS *:log"))).await;
    shards.rotate_left(logs.iter().position(|logs| !logs.is_empty()).unwrap());
    logs.concat().remove(0)
}

#[tokio::test]
async fn a_cluster_spreads_conversations_over_its_shards() {
    let shards = Redis::start_cluster().await;
    let (one, another) = (shards[0].url(), shards[2].url());
    let (first, second) = (Gateway::start(&["--store", &one]).await, Gateway::start(&["--store", &another]).await);
    let run_conversation = async |number| {
        let client = Peer::client(&first, &format!("conversation=c{number}")).await;
        assert_echoed(&client, "here,", 1).await;
        client.resume(&second).await;
        assert_echoed(&client, "there", 2).await;
        assert_eq!(client.text("AGENT"), "here,there");
    };
    join_all((0..30).map(run_conversation)).await;
    for shard in &shards {
        assert!(shard.query::<Vec<String>>("KEYS *:log").await.len() >= 3);
    }
}

#[tokio::test]
async fn sessions_resume_when_their_slot_moves_to_another_shard() {
    let mut shards = Redis::start_cluster().await;
    let fixture = CrossNodeFixture::start(&["--store", &shards[0].url()]).await;
    fixture.exchange_messages("before,", 1).await;

    let log = move_owning_shard_to_front(&mut shards).await;
    let (from, to) = (&shards[0], &shards[1]);
    let slot: u16 = from.query(&format!("CLUSTER KEYSLOT {log}")).await;
    let (from_id, to_id): (String, String) = (from.query("CLUSTER MYID").await, to.query("CLUSTER MYID").await);
    to.query::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}")).await;
    from.query::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}")).await;
    let keys: Vec<String> = from.query(&format!("CLUSTER GETKEYSINSLOT {slot} 100")).await;
    from.query::<()>(&format!("MIGRATE 127.0.0.1 {}  0 10000 KEYS {}", to.port, keys.join(" "))).await;
    for shard in [to, from, &shards[2]] {
        shard.query::<()>(&format!("CLUSTER SETSLOT {slot} NODE {to_id}")).await;
    }

    fixture.recover().await;
    fixture.exchange_messages("after", 2).await;
    fixture.assert_both_have("before,after");
}

#[tokio::test]
async fn a_shards_failover_loses_nothing_that_was_acknowledged() {
    let (mut shards, replica) = tokio::join!(Redis::start_cluster(), Redis::with(Redis::CLUSTER_SETTINGS));
    let fixture = CrossNodeFixture::start(&["--store", &shards[0].url()]).await;
    fixture.exchange_messages("first,", 1).await;
    move_owning_shard_to_front(&mut shards).await;
    join_all(shards.iter().map(|shard| shard.add_cluster_node(&replica))).await;
    replica.wait_for_reply("CLUSTER INFO", "cluster_state:ok").await;
    let primary: String = shards[0].query("CLUSTER MYID").await;
    replica.query::<()>(&format!("CLUSTER REPLICATE {primary}")).await;
    replica.wait_for_reply("INFO replication", "master_link_status:up").await;
    fixture.exchange_messages("before,", 2).await;

    // The frames that carried the acks must be on the replica too, or their sessions would rightly fail to resume.
    shards[0].wait_for_replication(&replica).await;
    shards[0].kill().await;
    fixture.client.send_message("USER", &["during,"]).await;
    fixture.agent.send_message("AGENT", &["during,"]).await;
    tokio::join!(wait_for_readiness(&fixture.client_node, 503), wait_for_readiness(&fixture.worker_node, 503));
    // The same promotion as an election's, without the wait for one.
    replica.query::<()>("CLUSTER FAILOVER TAKEOVER").await;
    fixture.recover().await;
    fixture.exchange_messages("after", 4).await;
    fixture.assert_both_have("first,before,during,after");
}
