//! The value of `--container-image`: `[USER@][REGISTRY#]IMAGE[:TAG][@DIGEST]`, or a path.

use super::ExpectedSyntax;

const EXPECTED: ExpectedSyntax =
    ExpectedSyntax("[USER@][REGISTRY#]IMAGE[:TAG], or a path that begins with / or .");
const NO_PASSWORD: ExpectedSyntax =
    ExpectedSyntax("an image without a password, which belongs in the runtime's credentials file");
const DIGEST_PREFIX: &str = "sha256:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageSource<'a> {
    /// A squashfs file.
    File(&'a str),
    Registry(RegistryImage<'a>),
    /// The whole of a `dockerd://` or `podman://` address, for an image that the node's engine has.
    Engine(&'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegistryImage<'a> {
    pub user: Option<&'a str>,
    /// `None` stands for Docker Hub.
    pub registry: Option<&'a str>,
    pub repository: &'a str,
    pub tag: &'a str,
    /// If there is one, the tag does not count.
    pub digest: Option<&'a str>,
}

pub fn parse(text: &str) -> Result<ImageSource<'_>, ExpectedSyntax> {
    if text.starts_with(['.', '/']) {
        return Ok(ImageSource::File(text));
    }
    match text.split_once("://") {
        None => RegistryImage::parse(text).map(ImageSource::Registry),
        Some(("docker", rest)) => RegistryImage::parse(rest).map(ImageSource::Registry),
        Some(("dockerd" | "podman", rest)) if is_word(rest, "/._:-") => {
            Ok(ImageSource::Engine(text))
        }
        Some(_) => Err(EXPECTED),
    }
}

/// Whether this is `sha256:` and 64 hexadecimal digits.
pub fn is_digest(text: &str) -> bool {
    let digits = text.strip_prefix(DIGEST_PREFIX).unwrap_or_default();
    digits.len() == 64 && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// The image as it is recorded, without the name that its user has at the registry.
pub fn without_user(text: &str) -> &str {
    match parse(text) {
        Ok(ImageSource::Registry(RegistryImage { user: Some(user), .. })) => {
            &text.strip_prefix("docker://").unwrap_or(text)[user.len() + 1..]
        }
        _ => text,
    }
}

fn is_word(text: &str, punctuation: &str) -> bool {
    !text.is_empty()
        && text.chars().all(|it| it.is_ascii_alphanumeric() || punctuation.contains(it))
}

impl<'a> RegistryImage<'a> {
    fn parse(text: &'a str) -> Result<Self, ExpectedSyntax> {
        let (rest, digest) = match text.rsplit_once('@') {
            Some((rest, digest)) if digest.starts_with(DIGEST_PREFIX) => (rest, Some(digest)),
            _ => (text, None),
        };
        let (user, rest) = rest.rsplit_once('@').map_or((None, rest), |it| (Some(it.0), it.1));
        // enroot would log in with `USER:PASSWORD@`, and the job's record is no place for that.
        if user.is_some_and(|user| user.contains(':')) {
            return Err(NO_PASSWORD);
        }
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let split = rest.split_once('#').or(rest.split_once('/').filter(|it| is_host(it.0)));
        let (registry, rest) = split.map_or((None, rest), |it| (Some(it.0), it.1));
        let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let (tag, digest) = if is_digest(tag) { ("latest", Some(tag)) } else { (tag, digest) };
        let is_sound = user.is_none_or(|user| is_word(user, "_.!~*%&=+$,-@"))
            && registry.is_none_or(|registry| is_word(registry, ".:-_"))
            && is_word(repository, "/._-")
            && !repository.contains(|it: char| it.is_ascii_uppercase())
            && is_word(tag, "._-")
            && digest.is_none_or(is_digest);
        is_sound.then_some(Self { user, registry, repository, tag, digest }).ok_or(EXPECTED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_enroot_and_docker_write_them() {
        let digest = format!("sha256:{}", "0f".repeat(32));
        let parts = |text: &str| match parse(text) {
            Ok(ImageSource::Registry(RegistryImage {
                user,
                registry,
                repository,
                tag,
                digest,
            })) => [user, registry, Some(repository), Some(tag), digest]
                .map(Option::unwrap_or_default)
                .join(" "),
            other => format!("{other:?}"),
        };
        assert_eq!(parts("ubuntu"), "  ubuntu latest ");
        assert_eq!(parts("docker://rocm/pytorch:6.1"), "  rocm/pytorch 6.1 ");
        assert_eq!(
            parts("$oauthtoken@nvcr.io#nvidia/nemo:24"),
            "$oauthtoken nvcr.io nvidia/nemo 24 "
        );
        assert_eq!(parts("a@b.org@host:5000/x/y"), "a@b.org host:5000 x/y latest ");
        assert_eq!(parts(&format!("r.io#x:1@{digest}")), format!(" r.io x 1 {digest}"));
        assert_eq!(parts(&format!("x:{digest}")), format!("  x latest {digest}"));
        assert_eq!(parse("./a@b:c.sqsh"), Ok(ImageSource::File("./a@b:c.sqsh")));
        assert_eq!(parse("podman://x:1"), Ok(ImageSource::Engine("podman://x:1")));
        for bad in ["", "Ubuntu", "a b", "x:", "#x", "x@sha256:12", "http://x", "a#b#c", "x\n"] {
            assert_eq!(parse(bad), Err(EXPECTED), "{bad}");
        }
    }

    #[test]
    fn a_password_is_refused_and_a_user_is_not_recorded() {
        for text in ["me:secret@r.io#x", "docker://me:se@cret@r.io/x:1"] {
            assert_eq!(parse(text), Err(NO_PASSWORD));
        }
        assert_eq!(without_user("docker://me@r.io#x:1"), "r.io#x:1");
        assert_eq!(without_user("/images/me@x"), "/images/me@x");
    }
}
