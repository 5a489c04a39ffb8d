//! Headless Chromium, driven over WebDriver.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::trials::is_installed;
use crate::support::{BackgroundProcess, Cluster, CommandOutput, free_address, wait_for};

const QUIET: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server";
/// With no toolbar to draw, and one renderer for all pages, a page opens in half the time.
const QUICK: &str = "--kiosk --disable-site-isolation-trials --disable-features=InitialWebUI,RenderDocument,\
                     SpareRendererForSitePerProcess,WebUIOmniboxAimPopup,WebUIOmniboxPopup";

/// The key under which WebDriver gives an element's id.
const ELEMENT_KEY: &str = "element-6066-11e4-a52e-4f735466cecf";

pub struct Browser {
    session: String,
    _driver: BackgroundProcess,
}

pub fn is_there() -> bool {
    ["chromedriver", "curl"].into_iter().all(is_installed)
}

fn call(method: &str, url: &str, body: &Value) -> Value {
    let mut curl = Command::new("curl");
    curl.args([
        "-s",
        "--noproxy",
        "*",
        "--max-time",
        "120",
        "-X",
        method,
        "-d",
        &body.to_string(),
        url,
    ]);
    serde_json::from_str::<Value>(&CommandOutput::of(&mut curl).out).unwrap_or_default()["value"]
        .take()
}

impl Browser {
    pub fn start(cluster: &Cluster) -> Self {
        let address = free_address();
        let _driver =
            cluster.daemon(&format!("chromedriver --port={}", address.rsplit(':').next().unwrap()));
        // Chromium does not start as root with its sandbox.
        let as_root = nix::unistd::geteuid().is_root().then_some("--no-sandbox");
        let args = Vec::from_iter(
            [QUIET, QUICK].into_iter().flat_map(str::split_whitespace).chain(as_root),
        );
        let wanted = json!({ "capabilities": { "alwaysMatch": { "goog:chromeOptions": { "args": args } } } });
        let mut answer = Value::Null;
        wait_for(false, || {
            answer = call("POST", &format!("http://{address}/session"), &wanted);
            answer.is_null()
        });
        let id = answer["sessionId"].as_str().unwrap_or_else(|| panic!("{answer}"));
        Self { session: format!("http://{address}/session/{id}"), _driver }
    }

    fn post(&self, path: &str, body: Value) -> Value {
        call("POST", &format!("{}/{path}", self.session), &body)
    }

    pub fn open(&self, url: &str) {
        assert_eq!(self.post("url", json!({ "url": url })), Value::Null);
    }

    /// The value of a JavaScript expression.
    pub fn ask(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Returns the text of the first element that matches the selector, or the empty string.
    pub fn text(&self, selector: &str) -> String {
        let text = self.ask(&format!("document.querySelector({selector:?})?.textContent"));
        text.as_str().unwrap_or_default().to_owned()
    }

    /// Returns the text of every element that matches the selector.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        self.each(selector, "it.textContent")
    }

    /// Returns the rows of the table within an element, with `|` between their cells.
    pub fn rows(&self, within: &str) -> Vec<String> {
        self.each(
            &format!("{within} tbody tr"),
            "[...it.cells].map((td) => td.textContent).join('|')",
        )
    }

    /// Evaluates a JavaScript expression with each matching element as `it`, and returns the text.
    pub fn each(&self, selector: &str, expression: &str) -> Vec<String> {
        let all = format!(
            "[...document.querySelectorAll({selector:?})].map((it) => String({expression}))"
        );
        let values = self.ask(&all);
        serde_json::from_value(values.clone()).unwrap_or_else(|_| panic!("{all} gave {values}"))
    }

    /// Clicks the first element that matches, and waits for any page that this opens.
    #[track_caller]
    pub fn click(&self, selector: &str) {
        let found = self.post("element", json!({ "using": "css selector", "value": selector }));
        let id = found[ELEMENT_KEY].as_str().unwrap_or_else(|| panic!("{found}"));
        assert_eq!(self.post(&format!("element/{id}/click"), json!({})), Value::Null);
    }

    pub fn back(&self) {
        assert_eq!(self.post("back", json!({})), Value::Null);
    }

    /// Sets the width of the window in pixels. A narrow one is a phone's.
    pub fn resize(&self, width: u32) {
        let size =
            json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500 });
        let command = json!({ "cmd": "Emulation.setDeviceMetricsOverride", "params": size });
        self.post("goog/cdp/execute", command);
    }

    #[track_caller]
    pub fn await_text(&self, selector: &str, part: &str) {
        wait_for(part, || {
            Some(self.text(selector)).filter(|all| !all.contains(part)).unwrap_or(part.into())
        });
    }

    /// Presses each key in turn, wherever the focus is.
    pub fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        let keyboard =
            json!({ "type": "key", "id": "keyboard", "actions": Vec::from_iter(strokes) });
        assert_eq!(self.post("actions", json!({ "actions": [keyboard] })), Value::Null);
    }

    /// Sets the preferred colour scheme to `light` or `dark`.
    pub fn prefer(&self, scheme: &str) {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.post(
            "goog/cdp/execute",
            json!({ "cmd": "Emulation.setEmulatedMedia", "params": features }),
        );
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        call("DELETE", &self.session, &json!({}));
    }
}
