//! Reads byte ranges of the hub's files over HTTP, so that one layer costs only its own bytes.

use std::{fmt::Write, fs, io::Read, ops::Range, thread, time::Duration};

use ureq::{
    Agent, Body,
    config::RedirectAuthHeaders,
    http::Response,
    tls::{Certificate, RootCerts, TlsConfig},
};

use super::{
    hub::{home, path_setting, setting},
    source::{Content, File},
};

/// Requests in a row that may fail before a read is given up.
const ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const DEFAULT_TIMEOUT_SECONDS: f64 = 30.0;

#[derive(Clone)]
pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

enum Failure {
    NotFound,
    /// Another attempt may succeed.
    Passing(String),
    Lasting(String),
}

impl Failure {
    fn reason(self) -> String {
        match self {
            Self::NotFound => "the hub no longer has it".to_owned(),
            Self::Passing(why) | Self::Lasting(why) => why,
        }
    }
}

fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for failures in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(Failure::Passing(_)) => thread::sleep(FIRST_PAUSE * 4u32.pow(failures)),
            outcome => return outcome,
        }
    }
    attempt()
}

/// The system's certificates, or Mozilla's where it has none.
fn root_certificates() -> RootCerts {
    let system = rustls_native_certs::load_native_certs().certs;
    if system.is_empty() {
        return RootCerts::WebPki;
    }
    system.iter().map(|der| Certificate::from_der(der).to_owned()).into()
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn percent_encoded(path: &str) -> String {
    path.bytes().fold(String::new(), |mut encoded, byte| {
        match byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) {
            true => encoded.push(byte.into()),
            false => write!(encoded, "%{byte:02X}").expect("a string takes any text"),
        }
        encoded
    })
}

impl Client {
    pub fn new() -> Self {
        let seconds = setting("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<f64>().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0.0).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        let timeout = Some(Duration::from_secs_f64(seconds.min(86_400.0)));
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but the other provider builds in minutes")]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
            .root_certs(root_certificates());
        let config = Agent::config_builder()
            .user_agent(concat!("expertway/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_recv_response(timeout)
            .timeout_recv_body(timeout);
        let token = setting("HF_TOKEN").or_else(|| {
            let path = path_setting("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
            Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
        });
        let endpoint = setting("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').to_owned(), token }
    }

    /// Learns a file's size, or that the hub does not have it.
    pub fn open(&self, id: &str, revision: &str, name: &str) -> Result<Option<File>, String> {
        let url = |revision| format!("{}/{id}/resolve/{revision}/{}", self.endpoint, percent_encoded(name));
        let (mut response, bytes) = match with_retries(|| self.get(&url(revision), 0..1)) {
            Err(Failure::NotFound) => return Ok(None),
            outcome => outcome.map_err(Failure::reason)?,
        };
        let commit = header(&response, "x-repo-commit").map(str::to_owned);
        // A small file may come whole, since some servers take ranges only for large ones.
        let whole = response.status() == 200;
        if whole && name.ends_with(".safetensors") {
            return Err(format!("{} does not serve parts of files; run `hf download {id}` first", self.endpoint));
        }
        let body = response.body_mut().with_config().limit(super::source::MAX_JSON_BYTES).read_to_vec();
        let content = whole.then_some(body).transpose().map_err(|error| format!("{name}: {error}"))?;
        let bytes = content.as_ref().map_or(bytes, |content| content.len() as u64);
        let remote = RemoteFile { client: self.clone(), url: url(revision), bytes, commit, content };
        Ok(Some(File { name: name.to_owned(), bytes, content: Content::Remote(remote) }))
    }

    /// Asks for a range. Returns the response, and the size of the file if only the range was sent (0 otherwise).
    fn get(&self, url: &str, range: Range<u64>) -> Result<(Response<Body>, u64), Failure> {
        let mut request = self.agent.get(url).header("range", format!("bytes={}-{}", range.start, range.end - 1));
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let hub = &self.endpoint;
        let response = request.call().map_err(|error| Failure::Passing(format!("cannot reach {hub}: {error}")))?;
        match response.status().as_u16() {
            200 => Ok((response, 0)),
            206 => {
                let (asked, sent) = (format!("bytes {}-", range.start), header(&response, "content-range"));
                match sent.and_then(|sent| sent.strip_prefix(&asked)?.split_once('/')?.1.parse().ok()) {
                    Some(bytes) => Ok((response, bytes)),
                    None => Err(Failure::Lasting(format!("{hub} sent {:?} for {asked:?}", sent.unwrap_or_default()))),
                }
            }
            404 => Err(Failure::NotFound),
            status @ (401 | 403) => Err(Failure::Lasting(format!(
                "{hub} refused access (HTTP {status}); check the name, and for a private or gated model set HF_TOKEN"
            ))),
            status @ (408 | 429 | 500..) => Err(Failure::Passing(format!("{hub} answered HTTP {status}; try later"))),
            status => Err(Failure::Lasting(format!("{hub} answered HTTP {status}"))),
        }
    }
}

pub(super) struct RemoteFile {
    client: Client,
    url: String,
    bytes: u64,
    commit: Option<String>,
    /// The whole file, if it came in answer to the first request.
    content: Option<Vec<u8>>,
}

impl RemoteFile {
    pub fn commit(&self) -> Option<&str> {
        self.commit.as_deref()
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<(), String> {
        if let Some(content) = &self.content {
            let part = content.get(offset as usize..).and_then(|rest| rest.get(..out.len()));
            return part.map(|part| out.copy_from_slice(part)).ok_or_else(|| "it is cut off".to_owned());
        }
        let mut done = 0;
        while done < out.len() {
            done += with_retries(|| self.read_some(offset + done as u64, &mut out[done..])).map_err(Failure::reason)?;
        }
        Ok(())
    }

    /// Reads until `out` is full or the connection ends. Any progress is a success, and the caller asks for the rest.
    fn read_some(&self, offset: u64, out: &mut [u8]) -> Result<usize, Failure> {
        let (response, bytes) = self.client.get(&self.url, offset..offset + out.len() as u64)?;
        let covers_file = response.status() == 200 && out.len() as u64 == self.bytes;
        if bytes != self.bytes && !covers_file {
            return Err(Failure::Lasting("it changed on the hub while it was being read".to_owned()));
        }
        let (mut body, mut done) = (response.into_body().into_reader(), 0);
        while done < out.len() {
            match body.read(&mut out[done..]) {
                Ok(count @ 1..) => done += count,
                _ if done > 0 => return Ok(done),
                Ok(_) => return Err(Failure::Passing("the hub sent no data".to_owned())),
                Err(error) => return Err(Failure::Passing(format!("the download broke off: {error}"))),
            }
        }
        // Reading the end of the body hands the connection back for the next request.
        let _ = body.read(&mut [0]);
        Ok(done)
    }
}
