//! An HTTP reply on its way through the [`Proxy`](crate::real::Proxy).

/// A reply that a test may change.
pub struct Message {
    pub(crate) head: String,
    pub body: Vec<u8>,
}

impl Message {
    pub fn new(status: u16, body: &str) -> Self {
        Self { head: format!("HTTP/1.1 {status} Status\r\n\r\n"), body: body.into() }
    }

    pub fn add_header(&mut self, name: &str, value: &str) {
        self.head.insert_str(self.head.len() - 2, &format!("{name}: {value}\r\n"));
    }

    /// Makes the head announce the body as it is now.
    pub(crate) fn update_length(&mut self) {
        if !self.head.to_lowercase().contains("transfer-encoding:") {
            let lines = self.head.split_inclusive('\n');
            self.head =
                lines.filter(|it| !it.to_lowercase().starts_with("content-length:")).collect();
            self.add_header("content-length", &self.body.len().to_string());
        }
    }
}
