use std::{fs, os::unix::fs::symlink, path::Path, time::Duration};

use tokio::time::{sleep, timeout};

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);

fn file(path: &Path) -> SecretSource {
    SecretSource::File(path.display().to_string())
}

async fn next(
    readings: &mut watch::Receiver<Reading>,
) -> Result<Arc<SecretData>, byway_config::Diagnostic> {
    timeout(PATIENCE, readings.changed())
        .await
        .unwrap()
        .unwrap();
    readings.borrow_and_update().clone().unwrap()
}

/// As the kubelet writes a mounted Secret.
fn project(directory: &Path, version: &str, password: &str) {
    fs::create_dir(directory.join(version)).unwrap();
    fs::write(directory.join(version).join("password"), password).unwrap();
    symlink(version, directory.join("..data_tmp")).unwrap();
    fs::rename(directory.join("..data_tmp"), directory.join("..data")).unwrap();
    let _ = symlink("..data/password", directory.join("password"));
}

#[tokio::test]
async fn a_directory_and_a_file_are_followed_through_the_kubelets_swap() {
    let directory = tempfile::tempdir().unwrap();
    let directory = directory.path();
    project(directory, "..1", "first");
    fs::write(directory.join("password~"), "an editor's backup").unwrap();
    let secrets = Secrets::spawn(None).unwrap();
    let mut both = [directory, &directory.join("password")].map(|path| secrets.follow(&file(path)));
    for readings in &mut both {
        let data = next(readings).await.unwrap();
        assert_eq!(data.get("password"), Some(&b"first"[..]));
        assert_eq!(format!("{data:?}"), r#"{"password"}"#);
    }
    project(directory, "..2", "second");
    for readings in &mut both {
        let data = next(readings).await.unwrap();
        assert_eq!(data.get("password"), Some(&b"second"[..]));
    }
}

#[tokio::test]
async fn what_cannot_be_read_is_named_with_the_fix() {
    let directory = tempfile::tempdir().unwrap();
    let (missing, large) = (
        directory.path().join("missing"),
        directory.path().join("large"),
    );
    fs::write(&large, vec![0; (1 << 20) + 1]).unwrap();
    let secrets = Secrets::spawn(None).unwrap();
    for (source, wanted) in [
        (file(&missing), "missing: no such file"),
        (file(&large), "large: larger than 1 MiB"),
        (file(Path::new("/dev/zero")), "not a regular file"),
        (SecretSource::Secret("a".to_owned()), "--kube"),
    ] {
        let error = next(&mut secrets.follow(&source)).await.unwrap_err();
        assert!(error.to_string().contains(wanted), "{error}");
    }
}

#[tokio::test]
async fn a_reader_is_shared_and_stops_with_its_last_receiver() {
    let secrets = Secrets::spawn(None).unwrap();
    let source = SecretSource::Secret("a".to_owned());
    let both = [secrets.follow(&source), secrets.follow(&source)];
    assert!(both[0].same_channel(&both[1]));
    drop(both);
    let stopped = async {
        while !secrets.followed.lock().unwrap().is_empty() {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(PATIENCE, stopped).await.unwrap();
    assert!(next(&mut secrets.follow(&source)).await.is_err());
}
