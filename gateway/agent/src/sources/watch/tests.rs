use std::{fs, io::Write};

use tokio::{sync::mpsc, time::sleep};

use super::*;
use crate::sources::{file_watch, files::Files};

#[tokio::test]
async fn only_a_finished_save_is_delivered() {
    let directory = tempfile::tempdir().unwrap();
    let [path, backup] = ["r.yaml", "r.yaml~"].map(|name| directory.path().join(name));
    fs::write(&path, "first").unwrap();
    let (sender, mut delivered) = mpsc::unbounded_channel::<Files>();
    file_watch::spawn(path.clone(), move |files| sender.send(files).is_ok()).unwrap();
    let mut next = async || {
        let files = timeout(PATIENCE, delivered.recv()).await.unwrap().unwrap();
        String::from_iter(files.sources.into_iter().map(|source| source.text))
    };
    assert_eq!(next().await, "first");

    let mut file = fs::File::create(&path).unwrap();
    for part in ["sec", "ond"] {
        sleep(2 * ABSENCE).await;
        file.write_all(part.as_bytes()).unwrap();
    }
    drop(file);
    assert_eq!(next().await, "second");

    fs::rename(&path, &backup).unwrap();
    sleep(ABSENCE / 20).await;
    fs::write(&path, "third").unwrap();
    assert_eq!(next().await, "third");

    fs::remove_file(&path).unwrap();
    assert_eq!(next().await, "");
}
