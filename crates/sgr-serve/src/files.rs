//! Finds a model's files, in a directory or on the Hugging Face hub.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use serde::de::DeserializeOwned;

/// Timeouts for the hub's first response, with and without a cached copy to fall back on.
const HUB_TIMEOUT_WITH_CACHE: Duration = Duration::from_secs(5);
const HUB_TIMEOUT_WITHOUT_CACHE: Duration = Duration::from_secs(60);

pub struct ModelFiles {
    /// The hub id or the directory, as the user specified it.
    name: String,
    source: Source,
}

enum Source {
    Directory(PathBuf),
    Hub(Snapshot),
}

impl ModelFiles {
    /// Opens the directory `name`, or else the hub repository `name`, which must contain the small file `probe_file`.
    pub async fn from_name(name: &str, revision: Option<&str>, probe_file: &str) -> Result<Self> {
        let source = if Path::new(name).is_dir() {
            ensure!(revision.is_none(), "--revision is for a model on the hub, but {name} is a directory");
            Source::Directory(name.into())
        } else if is_hub_id(name) {
            let snapshot = Snapshot::from_revision(name, revision.unwrap_or("main"), probe_file).await;
            Source::Hub(snapshot.with_context(|| format!("cannot fetch {name} from the Hugging Face hub"))?)
        } else {
            bail!("{name:?} is neither a directory nor a Hugging Face id such as Qwen/Qwen2.5-7B-Instruct")
        };
        Ok(Self { name: name.to_owned(), source })
    }

    pub async fn find_file(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.source {
            // A broken symlink counts as present, so that reading it is an error and not a silent default.
            Source::Directory(model_directory) => {
                Ok(Some(model_directory.join(file)).filter(|path| path.symlink_metadata().is_ok()))
            }
            Source::Hub(snapshot) => snapshot
                .find_file(file)
                .await
                .with_context(|| format!("cannot fetch {file} of {}", self.name)),
        }
    }

    pub async fn require_file(&self, file: &str) -> Result<PathBuf> {
        self.find_file(file).await?.with_context(|| self.format_missing_file_error(file))
    }

    pub async fn read_optional_text(&self, file: &str) -> Result<Option<String>> {
        let Some(path) = self.find_file(file).await? else { return Ok(None) };
        read_text(&path).map(Some)
    }

    /// Reads an optional JSON file.
    pub async fn read_json_or_default<T: DeserializeOwned + Default>(&self, file: &str) -> Result<T> {
        let Some(text) = self.read_optional_text(file).await? else { return Ok(T::default()) };
        serde_json::from_str(&text).with_context(|| format!("{file} of {} is not valid", self.name))
    }

    /// The safetensors files: one, or the shards that an index lists.
    pub async fn find_weight_files(&self) -> Result<Vec<PathBuf>> {
        if let Some(single) = self.find_file("model.safetensors").await? {
            return Ok(vec![single]);
        }
        let index = self.find_file("model.safetensors.index.json").await?;
        let index = index.with_context(|| {
            self.format_missing_file_error("model.safetensors or model.safetensors.index.json")
        })?;
        let mut shards = Vec::new();
        for shard in sgr_model::list_weight_files(&index)? {
            shards.push(self.require_file(&shard).await?);
        }
        Ok(shards)
    }

    /// Downloads a corrupt cached file again. Returns false if the hub is not in use.
    pub async fn redownload_file(&self, path: &Path) -> Result<bool> {
        let Source::Hub(snapshot @ Snapshot { cache_only: false, .. }) = &self.source else {
            return Ok(false);
        };
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        tracing::warn!("the cached copy of {file} is corrupt");
        let download = snapshot.repository.download_file().filename(&*file).revision(&snapshot.revision);
        let download = download.force_download(true).progress(DownloadBar::new(&file)).send().await;
        download.map(|_| true).with_context(|| format!("cannot fetch {file} of {}", self.name))
    }

    fn format_missing_file_error(&self, file: &str) -> String {
        match &self.source {
            Source::Hub(Snapshot { cache_only: true, .. }) => {
                format!("the cached copy of {} has no {file}, and the hub is not in use", self.name)
            }
            _ => format!("{} has no {file}", self.name),
        }
    }
}

/// Reads a text file, with or without a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let find_line_number =
        || 1 + text.lines().take_while(|line_text| !line_text.contains(char::REPLACEMENT_CHARACTER)).count();
    ensure!(!is_malformed, "{}, line {}: it is not UTF-8", path.display(), find_line_number());
    Ok(text.into_owned())
}

pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{} is not JSON", path.display()))
}

fn is_hub_id(name: &str) -> bool {
    let is_valid_segment = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
    };
    name.split_once('/')
        .is_some_and(|(owner, repository)| is_valid_segment(owner) && is_valid_segment(repository))
}

/// One commit of a repository, so that its files are consistent even if the branch moves during the download.
struct Snapshot {
    repository: HFRepository<RepoTypeModel>,
    revision: String,
    cache_only: bool,
}

impl Snapshot {
    async fn from_revision(id: &str, revision: &str, probe_file: &str) -> Result<Self> {
        let (owner, name) = hf_hub::split_id(id);
        let repository = HFClient::new()?.model(owner, name);
        let snapshot = Self { repository, revision: revision.to_owned(), cache_only: true };
        let cached = snapshot.find_file(probe_file).await?;
        if is_offline() {
            ensure!(cached.is_some(), "it is not in the cache, and HF_HUB_OFFLINE is set");
            return Ok(snapshot);
        }

        let timeout = if cached.is_some() { HUB_TIMEOUT_WITH_CACHE } else { HUB_TIMEOUT_WITHOUT_CACHE };
        let commit = match snapshot.fetch_latest_commit(probe_file, timeout).await {
            Ok(commit) => commit,
            Err(error) if cached.is_some() => {
                tracing::warn!("using the cached copy of {id}, since the hub failed: {error}");
                return Ok(snapshot);
            }
            Err(error) => {
                bail!("{error}. Check the id, the revision and the network. A private model needs HF_TOKEN")
            }
        };
        if !cached.is_some_and(|path| path.ends_with(Path::new(&commit).join(probe_file))) {
            // Fetching a file by the revision's name records the commit in the cache, for offline use.
            let download = snapshot.repository.download_file().filename(probe_file).revision(revision);
            download.force_download(true).send().await?;
        }
        Ok(Self { revision: commit, cache_only: false, ..snapshot })
    }

    async fn fetch_latest_commit(&self, file: &str, timeout: Duration) -> Result<String> {
        let metadata = self.repository.get_file_metadata().filepath(file).revision(&self.revision).send();
        let response = tokio::time::timeout(timeout, metadata).await;
        Ok(response.with_context(|| format!("no response within {} s", timeout.as_secs()))??.commit_hash)
    }

    async fn find_file(&self, file: &str) -> Result<Option<PathBuf>, HFError> {
        let download = self.repository.download_file().filename(file).revision(&self.revision);
        match download.local_files_only(self.cache_only).progress(DownloadBar::new(file)).send().await {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Reads `HF_HUB_OFFLINE` as Hugging Face's Python library does. The Rust one does not read it.
fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Reports one file's download: a log line, and a progress bar on a terminal.
struct DownloadBar(ProgressBar);

impl DownloadBar {
    fn new(file: &str) -> Self {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")
                .expect("the template is valid");
        let bar = ProgressBar::hidden().with_style(style).with_message(file.to_owned());
        Self(bar.with_finish(ProgressFinish::AndClear))
    }
}

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                tracing::info!("downloading {} ({})", self.0.message(), HumanBytes(*total_bytes));
                self.0.set_length(*total_bytes);
                self.0.set_draw_target(ProgressDrawTarget::stderr());
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
