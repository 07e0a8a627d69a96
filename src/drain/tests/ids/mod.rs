//! One user is one session, whatever the application does with its ids.

mod carriers;
mod cookies;
mod endings;
mod first_requests;
mod joining;
mod presets;
mod sticky_cookie;
mod unreturned;

use super::app::{App, JSON};
use super::*;

impl App {
    fn drain(&mut self, n: u8) {
        self.0.fleet.start_drain(&uid(n), self.0.now);
        self.0.wait(2);
    }
}
