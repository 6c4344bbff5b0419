//! An HTTP proxy in front of an S3 server, which counts requests, slows them and makes them fail.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::{S3Server, StoreAccess};
use crate::http::Message;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    /// Requests get no answer until the fault is lifted.
    Hang,
    /// Requests whose head holds this text get this status.
    Refuse(&'static str, u16),
    /// As `Refuse`, for the one such request with this number.
    RefuseOne(&'static str, u16, usize),
}

/// A request that arrived.
#[derive(Clone, Debug)]
pub struct Seen {
    pub line: String,
    pub sent_bytes: usize,
    pub received_bytes: usize,
}

type Edit = dyn Fn(&str, &mut Message) + Send + Sync;

pub struct Proxy {
    pub access: StoreAccess,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    fault: Mutex<Fault>,
    lifted: Condvar,
    seen: Mutex<Vec<Seen>>,
    link: Mutex<Option<Link>>,
    edit: Mutex<Option<Arc<Edit>>>,
}

#[derive(Clone, Copy)]
struct Link {
    latency: Duration,
    bytes_per_second: f64,
    /// When the bytes that were let through so far will have passed.
    free_at: Instant,
}

/// The proxy answers such a request itself, with as many bytes as the path goes on to say.
const BLANK: &str = "GET /blank/";

impl Proxy {
    pub fn new(server: &S3Server) -> Self {
        Self::to(server.port, &server.access())
    }

    /// For the server on this port of loopback, to which `access` leads.
    pub fn to(port: u16, access: &StoreAccess) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let (access, shared) =
            (access.with("AWS_ENDPOINT_URL", &endpoint), Arc::<Shared>::default());
        let serving = shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = serving.clone();
                thread::spawn(move || shared.relay(client, port));
            }
        });
        Self { access, shared }
    }

    pub fn set(&self, fault: Fault) {
        *self.shared.fault.lock() = fault;
        self.shared.lifted.notify_all();
    }

    /// Shows `edit` the head of each request, and lets it change the server's reply.
    pub fn edit_replies(&self, edit: impl Fn(&str, &mut Message) + Send + Sync + 'static) {
        *self.shared.edit.lock() = Some(Arc::new(edit));
    }

    /// Delays each request, and caps the bandwidth of all of them together.
    pub fn slow_down(&self, latency: Duration, bytes_per_second: f64) {
        *self.shared.link.lock() =
            Some(Link { latency, bytes_per_second, free_at: Instant::now() });
    }

    /// Makes GETs of `bytes`, one after another, that cost the link and nothing else.
    pub fn get_blanks(&self, count: usize, bytes: usize) {
        let address = self.access.get("AWS_ENDPOINT_URL").trim_start_matches("http://");
        let mut proxy = BufReader::new(TcpStream::connect(address).unwrap());
        for _ in 0..count {
            proxy
                .get_mut()
                .write_all(format!("{BLANK}{bytes} HTTP/1.1\r\n\r\n").as_bytes())
                .unwrap();
            assert_eq!(read_message(&mut proxy, true).unwrap().1.len(), bytes);
        }
    }

    /// The requests since the last call.
    pub fn take(&self) -> Vec<Seen> {
        std::mem::take(&mut self.shared.seen.lock())
    }

    /// The bytes of the requests' bodies since the last [`Self::take`].
    pub fn take_uploaded_bytes(&self) -> usize {
        self.take().iter().map(|seen| seen.sent_bytes).sum()
    }
}

impl Shared {
    fn relay(&self, client: TcpStream, port: u16) -> io::Result<()> {
        let connect = || {
            let server = TcpStream::connect(("127.0.0.1", port))?;
            server.set_nodelay(true)?;
            server.set_read_timeout(Some(Duration::from_secs(120)))?;
            io::Result::Ok(BufReader::new(server))
        };
        client.set_nodelay(true)?;
        let (mut client, mut server) = (BufReader::new(client), connect()?);
        loop {
            let (head, body) = read_message(&mut client, true)?;
            let line = head.lines().next().unwrap_or_default().to_owned();
            let latency = self.link.lock().map(|link| link.latency);
            let arrived = Instant::now();
            thread::sleep(latency.unwrap_or_default());
            self.carry(&body, &mut io::sink())?;
            // The server has seen nothing meanwhile, and may have closed the connection as idle.
            if arrived.elapsed() > Duration::from_secs(1) {
                server = connect()?;
            }
            let reply = match self.refusal(&head) {
                Some(status) => {
                    format!("HTTP/1.1 {status} Fault\r\ncontent-length: 0\r\n\r\n").into_bytes()
                }
                None if let Some(bytes) = line.strip_prefix(BLANK) => {
                    let bytes = bytes.trim_end_matches(" HTTP/1.1").parse().unwrap();
                    let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {bytes}\r\n\r\n");
                    [head.as_bytes(), &vec![0; bytes]].concat()
                }
                None => {
                    server.get_mut().write_all(&[head.as_bytes(), &body].concat())?;
                    let has_body = !line.starts_with("HEAD");
                    let (reply_head, body) = read_message(&mut server, has_body)?;
                    let closes = reply_head.to_lowercase().contains("connection: close");
                    let mut reply = Message { head: reply_head, body };
                    let edit = self.edit.lock().clone();
                    if let Some(edit) = edit {
                        edit(&head, &mut reply);
                        if has_body {
                            reply.update_length();
                        }
                        if closes {
                            reply.add_header("connection", "close");
                        }
                    }
                    [reply.head.as_bytes(), &reply.body].concat()
                }
            };
            self.seen.lock().push(Seen {
                line,
                sent_bytes: body.len(),
                received_bytes: reply.len(),
            });
            self.carry(&reply, client.get_mut())?;
        }
    }

    /// Transfers take turns, about a millisecond at a time.
    fn carry(&self, bytes: &[u8], to: &mut impl Write) -> io::Result<()> {
        let Some(Link { bytes_per_second, .. }) = *self.link.lock() else {
            return to.write_all(bytes);
        };
        for slice in bytes.chunks((bytes_per_second as usize / 1000).max(4096)) {
            let passed = {
                let mut link = self.link.lock();
                let free_at = &mut link.as_mut().unwrap().free_at;
                // A thread that woke up late may catch up.
                let start = (Instant::now() - Duration::from_millis(1)).max(*free_at);
                *free_at = start + Duration::from_secs_f64(slice.len() as f64 / bytes_per_second);
                *free_at
            };
            thread::sleep(passed.saturating_duration_since(Instant::now()));
            to.write_all(slice)?;
        }
        Ok(())
    }

    fn refusal(&self, head: &str) -> Option<u16> {
        let mut fault = self.fault.lock();
        self.lifted.wait_while(&mut fault, |fault| *fault == Fault::Hang);
        match &mut *fault {
            Fault::Refuse(text, status) if head.contains(*text) => Some(*status),
            Fault::RefuseOne(text, status, countdown) if head.contains(*text) => {
                *countdown = countdown.wrapping_sub(1);
                (*countdown == 0).then_some(*status)
            }
            _ => None,
        }
    }
}

/// The head, and the body as it was framed.
fn read_message(stream: &mut impl BufRead, has_body: bool) -> io::Result<(String, Vec<u8>)> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let lower = head.to_lowercase();
    let header = |name: &str| {
        lower.lines().find_map(|line| line.strip_prefix(name)).map(str::trim).filter(|_| has_body)
    };
    let mut body = Vec::new();
    if header("transfer-encoding:") == Some("chunked") {
        loop {
            let mut size = String::new();
            stream.read_line(&mut size)?;
            let len = u64::from_str_radix(size.trim(), 16).map_err(io::Error::other)?;
            body.extend(size.as_bytes());
            stream.take(len + 2).read_to_end(&mut body)?;
            if len == 0 {
                return Ok((head, body));
            }
        }
    }
    body.resize(header("content-length:").map_or(0, |len| len.parse().unwrap()), 0);
    stream.read_exact(&mut body)?;
    Ok((head, body))
}
