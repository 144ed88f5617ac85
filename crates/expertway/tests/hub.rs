//! The options that only Rust has for the hub. `tests/checkpoints/test_hub.py` has the rest, through the command line.
#![cfg(feature = "hub")]

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{env, thread};

use expertway::{Error, HubOptions, StoredLayer};

#[test]
fn the_token_and_revision_reach_the_hub_and_no_message_shows_the_token() {
    let (hub, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    // SAFETY: this is the only test of its process, and it has started no thread yet.
    unsafe {
        env::set_var("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
        env::set_var("HF_HUB_CACHE", home.path());
        env::set_var("HF_TOKEN", "implicit");
        env::set_var("NO_PROXY", "127.0.0.1");
        ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().for_each(|name| env::remove_var(name));
    }
    let server = thread::spawn(move || {
        let (mut stream, _) = hub.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        stream.write_all(b"HTTP/1.1 401 No\r\nx-error-message: hf_secret\r\ncontent-length: 0\r\n\r\n").unwrap();
        request
    });
    let options = HubOptions::new().revision("v2").token("hf_secret");
    let message = StoredLayer::open_with("owner/model", 0, &options).err().unwrap().to_string();
    assert!(message.contains("HTTP 401") && !format!("{message} {options:?}").contains("hf_secret"), "{message}");
    let request = server.join().unwrap();
    assert!(request[0].contains("/resolve/v2/") && request.contains(&"authorization: Bearer hf_secret".to_owned()));

    let malformed = StoredLayer::open_with("owner/model", 0, &options.token("hf_secret\n"));
    assert!(matches!(malformed, Err(Error::Value(message)) if !message.contains("hf_secret")));
}
